# Two processes. Alone it trains the text model (accel fit ddp); after another config, that one's (accel fit digits ddp).
fallback: text
trainer:
  accelerator: cpu  # Every machine has two. With two cards, add trainer.accelerator=auto.
  devices: 2
  strategy: ddp
