# LoRA. Name this file after config.yaml on the command line.
model:
  init_args:
    lora_rank: 8
    lr: 5e-4
trainer:
  callbacks:
    - class_path: ModelCheckpoint
      init_args:
        trainable_only: true
