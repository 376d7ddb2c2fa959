"""A small object store for fsspec, with no rename and no folders, and a module to train against it."""

import io

import fsspec
import torch

import accel

SECRET = "dummy-secret-7f3a"
OPTIONS = {"secret": SECRET, "endpoint_url": "http://127.0.0.1:1"}
DATA = list(torch.randn(4, 2, 4, generator=torch.Generator().manual_seed(0)))


class Store(fsspec.AbstractFileSystem):
    protocol = "store"
    cachable = False
    objects = {}  # noqa: RUF012
    before = staticmethod(lambda request, path: None)

    def __init__(self, secret=None, **options):
        super().__init__()
        if secret != SECRET:
            raise PermissionError(f"{secret} is not the secret")

    def ls(self, path, detail=True, **_):
        self.before("ls", path)
        if path in self.objects:
            return [{"name": path, "type": "file", "size": len(self.objects[path])}]
        found = {}
        for key, data in list(self.objects.items()):
            if key.startswith(f"{path}/"):
                name, slash, _ = key.removeprefix(f"{path}/").partition("/")
                found[name] = {"name": f"{path}/{name}", "type": "directory" if slash else "file", "size": len(data)}
        if not found:
            raise FileNotFoundError(path)
        return list(found.values())

    def info(self, path, **_):
        first = self.ls(path)[0]
        return first if first["name"] == path else {"name": path, "type": "directory", "size": 0}

    def cat_file(self, path, start=None, end=None, **_):
        self.before("get", path)
        if path not in self.objects:
            raise FileNotFoundError(path)
        return self.objects[path][start:end]

    def get_file(self, path, local, **_):
        data = self.cat_file(path)
        with open(local, "wb") as file:
            file.write(data)

    def pipe_file(self, path, value, mode="overwrite", **_):
        self.before("put", path)
        if mode == "create" and path in self.objects:
            raise FileExistsError(path)
        self.objects[path] = value

    def put_file(self, local, path, **_):
        with open(local, "rb") as file:
            self.pipe_file(path, file.read())

    def rm_file(self, path):
        self.before("rm", path)
        if self.objects.pop(path, None) is None:
            raise FileNotFoundError(path)


fsspec.register_implementation("store", Store, clobber=True)


def stored(path):
    return torch.load(io.BytesIO(Store.objects[path]), weights_only=True)


class Model(accel.Module):
    def __init__(self, width=3):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Linear(width, 2))

    def training_step(self, batch):
        loss = self.net(batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.03 / self.net[0].out_features, momentum=0.9)


def fit(model=None, ckpt_path=None, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    trainer = accel.Trainer(**{"accelerator": "cpu", "max_epochs": 2, **quiet, **options})
    trainer.fit(model or Model(), DATA, ckpt_path=ckpt_path)
    return trainer


def assert_same_weights(one, other):
    first, second = (getattr(each, "lightning_module", each).state_dict() for each in (one, other))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
