# A CNN on scikit-learn's handwritten digits. It needs: pip install scikit-learn
seed_everything: 0
trainer:
  accelerator: auto
  devices: auto
  max_epochs: 10
  log_every_n_steps: 10
model:
  class_path: accel.demos.digits.DigitsCNN
  init_args:
    channels: 32
    lr: 3e-3
data:
  class_path: accel.demos.digits.DigitsData
  init_args:
    batch_size: 32
