import pytest
import torch

import embertier as et
from embertier import distributed


@pytest.fixture(params=["local", "sharded"])
def backend(request, tmp_path_factory, monkeypatch):
    """With "sharded", `embertier.open` gives a sharded store of one rank."""
    if request.param == "local":
        yield request.param
        return

    def open_either(path, **options):
        """Readers stay plain, so that they check what the shard has stored."""
        return (plain if options.get("readonly") else distributed.open)(path, **options)

    plain, meeting = et.open, tmp_path_factory.mktemp("ranks") / "meeting"
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(et, "open", open_either)
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=0, world_size=1)
    yield request.param
    torch.distributed.destroy_process_group()
