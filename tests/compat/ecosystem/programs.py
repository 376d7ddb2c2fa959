"""Libraries used as their manuals show, with no word of accel. `programs.py ACCELERATOR NAME...` saves NAME.pt."""

import sys
import traceback

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import torch

ACCELERATOR = sys.argv[1]


def series():
    rng, time = np.random.default_rng(0), np.arange(60)
    values = [np.sin(time / (2 + index)) + index + rng.normal(0, 0.1, len(time)) for index in range(4)]
    frames = [pd.DataFrame({"unique_id": f"s{index}", "ds": time, "y": y}) for index, y in enumerate(values)]
    return pd.concat(frames, ignore_index=True)


def forecasting():
    from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor
    from lightning.pytorch.loggers import CSVLogger
    from pytorch_forecasting import QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet

    pl.seed_everything(0)
    frame = series()
    training = TimeSeriesDataSet(
        frame[frame.ds < 54],
        time_idx="ds",
        target="y",
        group_ids=["unique_id"],
        max_encoder_length=12,
        max_prediction_length=6,
        static_categoricals=["unique_id"],
        time_varying_unknown_reals=["y"],
        add_relative_time_idx=True,
    )
    validation = TimeSeriesDataSet.from_dataset(training, frame, predict=True).to_dataloader(train=False)
    model = TemporalFusionTransformer.from_dataset(
        training, hidden_size=8, dropout=0.0, learning_rate=0.01, loss=QuantileLoss(), optimizer="sgd"
    )
    trainer = pl.Trainer(
        max_epochs=2,
        accelerator=ACCELERATOR,
        gradient_clip_val=0.1,
        logger=CSVLogger("forecasting"),
        callbacks=[EarlyStopping("val_loss"), LearningRateMonitor()],
    )
    trainer.fit(model, training.to_dataloader(batch_size=36, shuffle=False), validation)
    loaded = TemporalFusionTransformer.load_from_checkpoint(
        trainer.checkpoint_callback.best_model_path, weights_only=False
    )
    return trainer, *(each.predict(validation, trainer_kwargs={"accelerator": ACCELERATOR}) for each in (model, loaded))


def neuralforecast():
    from neuralforecast import NeuralForecast
    from neuralforecast.models import NHITS

    frame = series()[lambda rows: rows.unique_id == "s1"]  # One series, so that shuffling cannot change a batch.
    model = NHITS(
        h=6,
        input_size=12,
        max_steps=8,
        val_check_steps=8,
        num_lr_decays=2,
        mlp_units=3 * [[16, 16]],
        windows_batch_size=None,
        early_stop_patience_steps=3,
        accelerator=ACCELERATOR,
        devices=1,
    )
    forecaster = NeuralForecast([model], freq=1)
    forecaster.fit(frame, val_size=6)
    forecaster.save("neuralforecast", overwrite=True)
    predictions = [each.predict()["NHITS"].to_numpy() for each in (forecaster, NeuralForecast.load("neuralforecast"))]
    return forecaster.models[0], *predictions


def tabular():
    from pytorch_tabular import TabularModel
    from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
    from pytorch_tabular.models import CategoryEmbeddingModelConfig

    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=96), "b": rng.normal(size=96), "c": rng.choice(list("xyz"), 96)})
    frame["target"] = frame.a - frame.b + (frame.c == "x")
    model = TabularModel(
        data_config=DataConfig(target=["target"], continuous_cols=["a", "b"], categorical_cols=["c"]),
        model_config=CategoryEmbeddingModelConfig(task="regression", layers="16-8", learning_rate=0.05),
        optimizer_config=OptimizerConfig(optimizer="SGD"),
        trainer_config=TrainerConfig(max_epochs=3, batch_size=16, accelerator=ACCELERATOR, devices=1),
    )
    model.fit(frame[:64], frame[64:], train_sampler=torch.utils.data.SequentialSampler(range(64)))
    model.evaluate(frame[64:], verbose=False)
    model.save_model("tabular")
    loaded = TabularModel.load_model("tabular")
    return model.trainer, *(each.predict(frame[64:])["target_prediction"].to_numpy() for each in (model, loaded))


def pruning():
    import optuna
    from optuna_integration import PyTorchLightningPruningCallback

    class Line(pl.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.save_hyperparameters()
            self.slope = torch.nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return self.slope * x

        def training_step(self, x, batch_idx):
            return (self(x) - 2 * x).square().mean()

        def validation_step(self, x, batch_idx):
            self.log("val_loss", self.training_step(x, batch_idx))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.hparams.lr)

    def objective(trial):
        callback = PyTorchLightningPruningCallback(trial, "val_loss")
        trainer = pl.Trainer(max_epochs=3, accelerator=ACCELERATOR, callbacks=[callback], logger=False)
        trainers.append(trainer)
        trainer.fit(Line(trial.suggest_float("lr", 0, 1)), data, data)
        return trainer.callback_metrics["val_loss"].item()

    data, trainers = torch.utils.data.DataLoader(torch.linspace(-1, 1, 16), batch_size=4), []
    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
    for lr in (0.1, 0.001, 0.2):
        study.enqueue_trial({"lr": lr})
    study.optimize(objective, n_trials=3)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED", "COMPLETE"]
    best = trainers[study.best_trial.number]
    models = best.lightning_module, Line.load_from_checkpoint(best.checkpoint_callback.best_model_path)
    return best, *(torch.cat(best.predict(model, data)) for model in models)


class Regressor(pl.LightningModule):
    def __init__(self, activation: torch.nn.Module, width: int = 2):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(1, width), activation, torch.nn.Linear(width, 1))

    def forward(self, x):
        return self.net(x)

    def training_step(self, x, batch_idx):
        return (self(x) - x).square().mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.linspace(-1, 1, 16)[:, None], batch_size=4)


def cli():
    from lightning.pytorch.cli import LightningCLI

    sys.argv = ["train.py", "fit", "--seed_everything=0", "--model=Regressor", "--model.activation=torch.nn.Tanh"]
    sys.argv += ["--optimizer=SGD", "--optimizer.lr=0.1", "--trainer.max_epochs=1", "--trainer.default_root_dir=cli"]
    sys.argv += ["--trainer.callbacks+=LearningRateMonitor", f"--trainer.accelerator={ACCELERATOR}"]
    first = LightningCLI().trainer
    sys.argv = ["train.py", "fit", f"--config={first.log_dir}/config.yaml", "--trainer.max_epochs=2"]
    sys.argv += [f"--ckpt_path={first.checkpoint_callback.best_model_path}"]
    trainer = LightningCLI(save_config_kwargs={"overwrite": True}).trainer
    loaded = Regressor.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    return trainer, *(model(torch.ones(1, 1)) for model in (trainer.lightning_module, loaded))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        try:
            made, predicted, reloaded = globals()[name]()
            bases = {cls.__module__.partition(".")[0] for cls in type(made).__mro__}
            result = {"bases": sorted(bases), "predicted": torch.tensor(predicted.tolist())}
            result["reloaded"] = torch.tensor(reloaded.tolist())
        except Exception:  # The other libraries still get their turn.
            result = {"error": traceback.format_exc()}
            traceback.print_exc()
        torch.save(result, f"{name}.pt")
