"""Stands for a vendor's torch plug-in: it adds `torch.npu`, a true second device that accel has never heard of."""


def load():
    from accel.simulation import backend, collectives, drivers
    from accel.simulation.card import GIB, Kind, card

    card.kind, card.count = Kind("npu", "npu", "An NPU", GIB, "npuccl", is_plugin=True), 2
    backend.add_device(drivers.as_module("torch.npu", drivers.Discrete()))
    collectives.register_backend("npuccl")
