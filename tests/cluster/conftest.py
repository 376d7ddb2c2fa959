import os

import pytest


@pytest.fixture
def network(tmp_path_factory):
    if "ACCEL_TEST_NAMESPACE" not in os.environ:
        pytest.skip("needs the namespaces of `make test-cluster`")
    from tests.cluster.network import Network

    network = Network(tmp_path_factory.mktemp("network"))
    yield network
    network.close()
