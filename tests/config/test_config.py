import enum
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import pytest
import torch
import yaml

import accel
from accel.config.loading import load_config
from accel.errors import MisconfigurationException


class Colour(enum.Enum):
    RED = "r"


class Model(accel.Module):
    def __init__(
        self,
        lr: float = 0.1,
        width: int = 4,
        name: str = "",
        flag: bool = False,
        limit: int | None = 1,
        mode: Literal["min", "max"] = "min",
        colour: Colour = Colour.RED,
        betas: tuple[float, float] = (0.0, 0.0),
        folder: Path | None = None,
        dtype: torch.dtype = torch.float32,
        head: torch.nn.Module | None = None,
        optimizer: Callable = torch.optim.SGD,
        blocks: set[type] | None = None,
        bare=0,
        anything=None,
    ):
        given = dict(locals())
        super().__init__()
        self.given = {name: value for name, value in given.items() if name not in ("self", "__class__")}


class Smaller(accel.Module):
    def __init__(self, lr: float):
        super().__init__()
        self.given = {"lr": lr}


class Child(Model):
    def __init__(self, depth: int = 1, **kwargs):
        super().__init__(**kwargs)


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    monkeypatch.setattr(sys, "path", list(sys.path))


def load(*texts, overrides=()):
    names = ["a.yaml", "b.yaml"][: len(texts)]
    for name, text in zip(names, texts, strict=True):
        Path(name).write_text(text, encoding="utf-8")
    return load_config(names, overrides)


def model_with(*lines):
    return "model:\n  class_path: mine.Model\n  init_args:\n" + "".join(f"    {line}\n" for line in lines)


def reloaded(config):
    return load(config.to_yaml())


@pytest.mark.parametrize(
    ("name", "typed", "expected"),
    [
        ("lr", "1e-3", 0.001),
        ("lr", "'1E-3'", 0.001),
        ("lr", ".5", 0.5),
        ("lr", "1", 1.0),
        ("width", '"32"', 32),
        ("width", "010", 10),
        ("width", "1_000", 1000),
        ("width", "1e3", 1000),
        ("name", "1.10", "1.10"),
        ("name", "no", "no"),
        ("name", "007", "007"),
        ("name", "1:30", "1:30"),
        ("name", "2024-01-02", "2024-01-02"),
        ("name", "'1e-3'", "1e-3"),
        ("name", r"\${kept}", "${kept}"),
        ("flag", "Yes", True),
        ("flag", "'false'", False),
        ("limit", "None", None),
        ("limit", "", None),
        ("mode", "MAX", "max"),
        ("colour", "red", Colour.RED),
        ("betas", "[0.9, '1']", (0.9, 1.0)),
        ("folder", "2024", Path("2024")),
        ("folder", "~/data", Path.home() / "data"),
        ("dtype", "torch.bfloat16", torch.bfloat16),
        ("blocks", "[torch.nn.Linear]", {torch.nn.Linear}),
        ("bare", "0.1", 0.1),
        ("bare", "'3'", 3),
        ("anything", "{0: 1e-3, no: '2', on: [None]}", {0: 0.001, "no": "2", "on": [None]}),
    ],
)
def test_a_value_arrives_as_its_argument_wants_it(name, typed, expected):
    in_file = load(model_with(f"{name}: {typed}"))
    on_command_line = load(model_with(), overrides=[f"model.{name}={typed}"])
    for config in (in_file, on_command_line, reloaded(in_file)):
        value = config.build_model().given[name]
        assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    "text",
    [
        "model: {class_path: mine.Model, init_args: {lr: 0.5}}",
        "model: {_target_: mine.Model, lr: 0.5}",
        "model: {class_path: 'mine:Model', dict_kwargs: {lr: 0.5}}",
        "MODEL: {Class_Path: mine.Model, INIT_ARGS: {LR: 0.5}}",
        "---\ntrainer:\ndata:\nmodel:\n\xa0\xa0_target_:\xa0mine.Model\n\xa0\xa0lr: 0.5\n---\n",
        "_base: &base {lr: 0.5, width: 9}\nmodel: {<<: *base, _target_: mine.Model, width: 4}",
        "rate: 0.5\nmodel: {_target_: mine.Model, lr: '${rate}'}",
        "model: {class_path: mine.Child, lr: '0.5'}",
        '{"model": {"class_path": "mine.Model", "init_args": {"lr": 5e-1}}}',
    ],
)
def test_every_spelling_builds_the_same_model(text):
    assert load(text).build_model().given == Model(lr=0.5).given


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_saved_on_windows(encoding):
    Path("a.yaml").write_bytes(model_with("name: é").replace("\n", "\r\n").encode(encoding))
    assert load_config(["a.yaml"]).build_model().given["name"] == "é"


@pytest.mark.parametrize(
    "section",
    [
        "trainer:\n  accelerator: CPU\n  devices: 0,1\n  precision: 64\n  strategy: DDP",
        "Trainer: {Accelerator: cpu, devices: 0,1, precision: '64-True'}",
        "trainer: {accelerator: cpu, devices: '2', precision: '64', max_epochs: '3'}",
    ],
)
def test_trainer_arguments_as_people_type_them(section):
    plan = load(section).build_trainer().plan
    assert (plan.accelerator, len(plan.devices), plan.strategy, plan.precision) == ("cpu", 2, "ddp", "64-true")


def test_later_files_and_overrides_win_key_by_key():
    first = model_with("lr: 1", "width: 1", "name: one", "anything: [1, 2]")
    second = "model: {width: 2, name: two, anything: [3]}\ntrainer:"
    overrides = ["model.init_args.NAME=three", "+model.anything[0]=4"]
    given = load(first, second, overrides=overrides).build_model().given
    assert [given[name] for name in ("lr", "width", "name", "anything")] == [1, 2, "three", [4]]


def test_an_empty_section_changes_nothing_and_null_removes():
    assert load(model_with("lr: 1"), "model:").build_model().given["lr"] == 1
    assert load_config(["text"], ["data=null", "model.vocab_size=9", "model.context=4"]).build_data() is None


def test_another_class_keeps_the_arguments_that_it_takes(capsys):
    config = load(model_with("lr: 1", "width: 1"), overrides=["model=mine.Smaller"])
    assert config.build_model().given == {"lr": 1}
    assert "a.yaml:5: model.width is left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    "reference",
    ["${model.width}", "${model.init_args.width}", "${.width}", "${...trainer.max_epochs}", "${oc.env:SEVEN}"],
)
def test_interpolations_see_the_overrides(reference, monkeypatch):
    monkeypatch.setenv("SEVEN", "7")
    config = load(model_with("width: 1", f"limit: {reference}"), overrides=["model.width=7", "trainer.max_epochs=7"])
    assert config.build_model().given["limit"] == 7


@pytest.mark.parametrize("text", ["a: b", "#1", "*.txt", r"C:\temp\new", "{epoch}-{step}", "x=1,y", "50%"])
def test_an_override_is_text_unless_it_is_a_list_or_a_mapping(text):
    assert load(model_with(), overrides=[f"model.name={text}"]).build_model().given["name"] == text


def test_objects_inside_arguments():
    config = load(
        model_with(
            "head: {class_path: torch.nn.Linear, init_args: {in_features: '2', out_features: 3}}",
            "optimizer: {class_path: torch.optim.Adam, init_args: {lr: 3e-4}}",
            "anything: {_target_: torch.nn.Linear, _partial_: true, out_features: 5}",
        )
        + "trainer:\n  callbacks:\n  - {class_path: EarlyStopping, monitor: loss}\n  - LearningRateMonitor\n",
        overrides=["trainer.callbacks.0.patience=9", "trainer.accelerator=cpu"],
    )
    for each in (config, reloaded(config)):
        given = each.build_model().given
        assert given["head"].weight.shape == (3, 2)
        assert given["optimizer"](given["head"].parameters()).defaults["lr"] == 3e-4
        assert given["anything"](1).weight.shape == (5, 1)
        stopping, monitor = each.build_trainer().callbacks[:2]
        assert (stopping.patience, type(monitor)) == (9, accel.callbacks.LearningRateMonitor)


@pytest.mark.parametrize("folder", [".", "configs"])
def test_a_class_beside_the_config_or_in_the_working_folder(folder):
    module = f"nearby_{len(folder)}"
    Path("configs").mkdir()
    Path(folder, f"{module}.py").write_text("import accel\nclass Near(accel.Module): ...")
    Path("configs/a.yaml").write_text(f"model: {module}.Near")
    assert type(load_config(["configs/a.yaml"]).build_model()).__name__ == "Near"


def test_ddp_works_alone_and_over_another_config():
    alone, merged = (yaml.safe_load(load_config(names).to_yaml()) for names in (["ddp"], ["digits", "DDP"]))
    digits = yaml.safe_load(load_config(["digits"]).to_yaml())
    assert (alone["model"]["class_path"], alone["trainer"]["devices"]) == ("accel.demos.text.CharTransformer", 2)
    assert merged == digits | {"trainer": digits["trainer"] | {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer:\n\tmax_epochs: 1", "a.yaml:2: this line has a tab"),
        (
            "trainer:\n  max_epochs: 1\n  max_epochs: 2",
            "a.yaml:3: the key 'max_epochs' is given twice, first at a.yaml:2",
        ),
        ("trainer: {}\nTrainer: {}", "a.yaml:2: the key 'trainer' is given twice"),
        (model_with("lr: 1", "LR: 2"), "a.yaml:5: the key 'lr' is given twice"),
        (model_with("lr: 1") + "  lr: 2", "a.yaml:5: the key 'lr' is given twice"),
        ("trainer:\n  max_epoch: 1", "a.yaml:2: trainer.max_epoch: .* Did you mean 'max_epochs'"),
        ("traner:\n  max_epochs: 1", "a.yaml:1: unknown key 'traner'. Did you mean 'trainer'"),
        ("max_epochs: 1", "Did you mean 'trainer.max_epochs'"),
        ("optimizer: {lr: 1}", "a.yaml:1: optimizer: .* --optimizer torch.optim.AdamW"),
        ("lr_scheduler: {class_path: StepLR, step_size: 1}", "needs a top-level `optimizer`"),
        ("trainer:\n  max_epochs:1", "a.yaml:1: trainer: expected the Trainer's arguments"),
        ("trainer:\n  max_epochs: many", "a.yaml:2: trainer.max_epochs: expected a whole number or null, not 'many'"),
        ("trainer:\n  max_epochs: 1\n  accelerator: cdua", "a.yaml:3: trainer: .*Did you mean 'cuda'"),
        ("trainer: {callbacks: [lightning.pytorch.plugins.MixedPrecision]}", "Set trainer.precision"),
        (model_with("widht: 1"), "a.yaml:4: model.widht: .* Did you mean 'width'"),
        (model_with("width: 1.5"), "a.yaml:4: model.width: expected a whole number, not 1.5"),
        (model_with("width: true"), "expected a whole number, not True"),
        (model_with("width:"), "expected a whole number, not nothing"),
        (model_with("lr: 0,001"), "expected a number, not '0,001'"),
        (model_with("bare: fast"), "model.bare: expected"),
        (model_with("mode: mean"), "expected 'min' or 'max'"),
        (model_with("betas: [1]"), "expected a list of 2"),
        (model_with("lr: ???"), r"a.yaml:4: model.lr: this needs a value. Add model.lr=VALUE"),
        (model_with("lr: ${nowhere}"), "a.yaml:4: model.lr: cannot resolve"),
        (model_with("name: ${open"), "a.yaml:4: model.name: cannot resolve"),
        (model_with("lr: ${model.lr}"), "a.yaml:4: this value refers to itself"),
        (model_with(r'name: "C:\Users"'), "a.yaml:4: .* single quotes"),
        (model_with("name: !!python/name:os.getcwd"), "a.yaml:4: the tag"),
        ("model: {clas_path: mine.Model}", "Is 'clas_path' meant to be 'class_path'"),
        ("model: mine.Modle", "a.yaml:1: model.class_path: cannot import mine.Modle.* Did you mean 'Model'"),
        ("model: absent.Model", "no module 'absent'"),
        ("model: torch.nn.ReLU", "torch.nn.ReLU is not"),
        ("model: mine.Smaller", "needs a value for lr"),
        ("model: {class_path: mine.Child, widht: 1}", "a.yaml:1: model: .*widht"),
        ("", "a.yaml: there is no model"),
        ("seed_everything: -1", "a.yaml:1: seed_everything: expected 0 to"),
        ("```yaml\ntrainer:\n```", "a.yaml:1: this line is a Markdown code fence"),
        ("trainer: {logger: csv}", "Did you mean 'CSVLogger'"),
        ("- a list", "a config is a mapping"),
        ("trainer:\n---\nmodel:", "a.yaml:3: a second YAML document"),
        ("fallback: nothing", "a.yaml:1: fallback: nothing is neither"),
    ],
)
def test_a_mistake_is_named_with_its_place(text, message):
    with pytest.raises(MisconfigurationException, match=message):
        config = load(text)
        config.build_trainer()
        config.build_model()


def test_a_module_that_fails_to_import_is_shown_at_its_line():
    Path("faulty.py").write_text("import os\nimport absent_dependency\n")
    with pytest.raises(MisconfigurationException, match=r"absent_dependency.*faulty.py:2"):
        load("model: faulty.Model")


@pytest.mark.parametrize(
    "text",
    [
        "#" * 2**20 + "\n",
        "_0: &0 [1, 1]\n" + "".join(f"_{n + 1}: &{n + 1} [{f'*{n}, ' * 9}]\n" for n in range(12)),
        "_0: &0 {a: 1}\n" + "".join(f"_{n + 1}: &{n + 1} {{a: *{n}}}\n" for n in range(500)),
        "_0: words\n" + "".join(f"_{n + 1}: {f'${{_{n}}}' * 9}\n" for n in range(12)),
        "_: &self [*self]",
        "_: " + "[" * 100_000,
        "_: '" + "${" * 5000 + "a" + "}" * 5000 + "'",
    ],
    ids=["large", "aliases", "alias chain", "interpolations", "loop", "nesting", "nested interpolations"],
)
def test_a_runaway_file_is_refused(text):
    with pytest.raises(MisconfigurationException, match=r"a\.yaml.*(limit|more than|needs a finished)"):
        load(text)


INDIRECT = ["${${_kN}}", "${oc.select:'_N'}", "${oc.select:no,${${_kN}}}", "${oc.decode:${oc.env:LEVELN}}"]


@pytest.mark.parametrize("form", INDIRECT)
@pytest.mark.parametrize("in_lists", [False, True])
def test_indirect_interpolations_count_towards_the_limits(form, in_lists, monkeypatch):
    def levels(count):
        tree = {"_0": "w" * 5000}
        for level in range(count):
            monkeypatch.setenv(f"LEVEL{level}", f"${{_{level}}}")
            tree[f"_k{level}"] = f"_{level}"
            item = form.replace("N", str(level))
            tree[f"_{level + 1}"] = [item] * 9 if in_lists else item * 9
        return yaml.safe_dump(tree, sort_keys=False)

    load(levels(1))
    with pytest.raises(MisconfigurationException, match=r"a\.yaml.*more than"):
        load(levels(12))


def test_the_environment_counts_towards_the_limits(monkeypatch):
    monkeypatch.setenv("LONG", "w" * 100_000)
    with pytest.raises(MisconfigurationException, match=r"a\.yaml:1.*more than"):
        load("_: " + "${oc.env:LONG}" * 30)


@pytest.mark.parametrize(
    "text",
    ['ckpt_path: "a\\0"', 'fallback: "~a\\0"', 'trainer: {default_root_dir: "a\\0"}', model_with('folder: "\\0"')],
)
def test_a_nul_in_a_path_is_named(text):
    with pytest.raises(MisconfigurationException, match=r"a\.yaml:\d.*NUL character"):
        load(text)


def test_any_text_survives_being_saved():
    generator = random.Random(0)
    pieces = [*"\\${}'\"#:-, \n\t01e.é\xa0", "${", "null", "None", "yes", "???", "\r", "\x85"]
    texts = ["".join(generator.choices(pieces, k=generator.randint(0, 5))) for _ in range(400)]
    config = load(model_with("anything: []"))
    config._model.arguments["anything"] = [text for text in texts if text != "???"]
    assert reloaded(config).build_model().given["anything"] == config.build_model().given["anything"]


def test_a_damaged_config_is_read_or_refused_and_never_crashes():
    generator = random.Random(0)
    clean = model_with("lr: ${.width}", "width: 2", "betas: [1, 2]") + "trainer: {max_epochs: 1, callbacks: [Timer]}\n"
    refused = 0
    for _ in range(300):
        text = list(clean)
        for _ in range(generator.randint(1, 3)):
            text[generator.randrange(len(text))] = generator.choice([*"\n\t :-[]{}&*!|>'\"%@$.,?0\0", "", ": "])
        try:
            load("".join(text)).to_yaml()
        except MisconfigurationException as error:
            assert all(str(fault).startswith("a.yaml") for fault in getattr(error, "faults", [error]))
            refused += 1
    assert 200 < refused < 300
