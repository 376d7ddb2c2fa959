# accel fit examples/finetune/config.yaml data.path=book.txt
seed_everything: 0
trainer:
  accelerator: auto
  devices: 1
  max_epochs: 1
  accumulate_grad_batches: 4
  gradient_clip_val: 1.0
  log_every_n_steps: 1
model:
  class_path: finetune.LanguageModel
  init_args:
    name: distilbert/distilgpt2
    lr: 5e-5
    warmup_steps: 10
data:
  class_path: finetune.Paragraphs
  init_args:
    path: ???
    tokenizer: ${model.init_args.name}
    length: 128
    batch_size: 4
