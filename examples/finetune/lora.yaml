# accel fit examples/finetune/config.yaml examples/finetune/lora.yaml data.path=book.txt
model:
  init_args:
    lora_rank: 8
    lr: 5e-4
trainer:
  callbacks:
    - class_path: ModelCheckpoint
      init_args:
        trainable_only: true
