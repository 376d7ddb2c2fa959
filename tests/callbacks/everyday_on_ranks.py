"""The everyday callbacks on two ranks, against one process with twice the batch."""

import torch

import accel
from accel.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from accel.strategies import FSDPStrategy
from accel.utilities import CombinedLoader, grad_norm
from tests.callbacks.everyday import CALLBACKS, Model, train, writer
from tests.toys import assert_same_weights, dataset, loader, trainer

STRATEGIES = {"ddp": lambda: "ddp", "fsdp": FSDPStrategy, "shards": lambda: FSDPStrategy(state_dict_type="sharded")}
NAMES = {
    "ddp": ["ema", "backbone"],
    "fsdp": ["sparse ema", "thawing", "accumulation"],
    "shards": ["mean of epochs", "backbone"],
}


class Seeing(Model):
    def training_step(self, batch, batch_idx):
        if not self.trainer.is_padding_batch:
            self.scores.append([None if part is None else int(part) for part in batch])
        return self(torch.ones(2, 4)).sum()

    def validation_step(self, batch, batch_idx): ...


def norms(seen):
    return LambdaCallback(on_before_optimizer_step=lambda _, module, __: seen.append(grad_norm(module, 2)))


def check_callback(name, strategy, alone):
    def run(*callbacks, norm=True, **arguments):
        ranks = {"devices": 2, "strategy": STRATEGIES[strategy]()}
        return train(CALLBACKS[name](accel), *callbacks, model=Model(norm), data=loader(32, 4), **ranks, **arguments)

    assert_same_weights(run(norm=False), alone, 1e-5)
    folder = f"{name} {strategy}"
    best = ModelCheckpoint(folder, "{epoch}", monitor="val_loss", save_top_k=-1)
    whole = run(best)
    assert_same_weights(run(ckpt_path=f"{folder}/epoch=1.ckpt"), whole)
    run(max_steps=5).trainer.save_checkpoint(f"{folder}/ended.ckpt")
    assert_same_weights(run(ckpt_path=f"{folder}/ended.ckpt"), whole)
    for path, score in best.best_k_models.items():
        torch.testing.assert_close(Model.load_from_checkpoint(path).eval().loss(next(iter(loader(8)))), score)


def check_average_moves_between_strategies(alone):
    def run(strategy, **arguments):
        ranks = {"devices": 2, "strategy": STRATEGIES[strategy](), "data": loader(32, 4)}
        return train(EMAWeightAveraging(decay=0.8), model=Model(False), **ranks, **arguments)

    for first, second in (("shards", "ddp"), ("ddp", "fsdp")):
        run(first, max_steps=5).trainer.save_checkpoint(f"{first}.ckpt")
        assert_same_weights(run(second, ckpt_path=f"{first}.ckpt"), alone, 1e-5)


def check_writer(strategy):
    own = trainer(devices=2, strategy=strategy, callbacks=[made := writer(accel)])
    own.predict(Model(), loader(9, 2, shuffle=True), return_predictions=False)
    indices = [index for batch in made.epoch[1][0] for index in batch]
    assert torch.equal(torch.cat(made.epoch[0]), dataset(9).tensors[0][indices])
    assert sorted(own.strategy.all_cat(torch.tensor(indices)).tolist()) == list(range(9))


def check_combined(mode, strategy):
    combined = CombinedLoader([torch.utils.data.DataLoader(range(count)) for count in (3, 7)], mode)
    model = train(model=Seeing(), data=combined, devices=2, strategy=strategy, max_epochs=1)
    expected = [[None if part is None else int(part) for part in batch] for batch, _, _ in combined]
    assert model.scores == expected[model.global_rank :: 2]


def main():
    alone = {name: train(CALLBACKS[name](accel), model=Model(False), devices=1) for name in CALLBACKS}
    train(norms(expected := []), model=Model(False), max_epochs=1, devices=1)
    overfitted = train(model=Model(False), overfit_batches=2, devices=1)
    for strategy in STRATEGIES:
        for name in NAMES[strategy]:
            check_callback(name, strategy, alone[name])
    check_average_moves_between_strategies(alone["ema"])
    for strategy in ("ddp", "fsdp"):
        ranks = {"devices": 2, "strategy": strategy}
        train(norms(seen := []), model=Model(False), data=loader(32, 4), max_epochs=1, **ranks)
        torch.testing.assert_close(seen, expected)
        model = train(model=Model(False), data=loader(32, 4, shuffle=True), overfit_batches=2, **ranks)
        assert_same_weights(model, overfitted, 1e-5)
        check_writer(strategy)
        for mode in ("min_size", "max_size_cycle", "max_size"):
            check_combined(mode, strategy)
    print("all checked")


if __name__ == "__main__":
    main()
