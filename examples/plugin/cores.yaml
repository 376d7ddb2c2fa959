# Goes on top of any config: accel fit text examples/plugin/cores.yaml
trainer:
  accelerator: cores
  devices: 2
  strategy: pinned
  max_steps: 20
