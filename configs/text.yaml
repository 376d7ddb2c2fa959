# A character-level transformer on Python's language reference, or on your own text: accel fit text data.path=FILE
seed_everything: 0
trainer:
  accelerator: auto
  devices: auto
  max_epochs: 4
model:
  class_path: accel.demos.text.CharTransformer
  init_args:
    vocab_size: ${data.init_args.vocab_size}
    context: ${data.init_args.context}
    width: 96
    layers: 2
    heads: 4
    lr: 5e-3
data:
  class_path: accel.demos.text.TextData
  init_args:
    path: null
    vocab_size: 128
    context: 64
    batch_size: 16
    windows_per_epoch: 4096
