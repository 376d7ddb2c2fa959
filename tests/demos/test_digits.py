import torch

from accel.demos.digits import DigitsCNN, DigitsData
from tests.cli.helpers import results


def test_the_config_reaches_97_percent_on_held_out_images(capsys):
    fit = results(capsys, "fit", "digits", "trainer.devices=1")
    assert results(capsys, "test", fit["config"], "--ckpt", fit["checkpoint"])["metrics"]["test_accuracy"] >= 0.97


def test_no_image_is_in_two_splits():
    data = DigitsData()
    images = torch.cat([split.tensors[0] for split in (data.train_set, data.val_set, data.test_set)])
    assert len(images.unique(dim=0)) == len(images) == 1797


def test_the_model_exports_from_its_example_input():
    model = DigitsCNN().eval()
    exported = torch.export.export(model, (model.example_input_array,)).module()
    image = DigitsData().test_set[:1][0]
    torch.testing.assert_close(exported(image), model(image))
