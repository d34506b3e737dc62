import ipaddress
import json

import numpy as np
import psutil
import pytest

from llmmem.collect import collect_activations, output


def test_two_workers_on_loopback_give_the_local_result(bert, texts, tmp_path, monkeypatch):
    pytest.importorskip("ray.data")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or they would starve beside the other tests
    table, layers = tmp_path / "data.csv", ["encoder.layer.1", "pooler"]
    table.write_text("\n".join(["text", *texts * 5]))
    options = {"batch_size": 3, "gpus": -1, "disable_parallel_threads": True}
    local = collect_activations(bert, table, layers, output_directory=tmp_path / "local", **options)

    commands, addresses, write = [], set(), output.Staged.write

    def look_then_write(*arguments):
        for process in psutil.Process().children(recursive=True) if not commands else ():
            try:
                commands.append(" ".join(process.cmdline()))
                for socket in process.net_connections("tcp"):
                    addresses.update(end.ip for end in (socket.laddr, socket.raddr) if end)
            except psutil.NoSuchProcess:
                continue
        write(*arguments)

    monkeypatch.setattr(output.Staged, "write", look_then_write)
    options |= {"backend": "ray", "num_workers": 2}
    spread = collect_activations(bert, table, layers, output_directory=tmp_path / "ray", **options)

    assert [path.name for path in spread] == [path.name for path in local]
    for mine, theirs in zip(local, spread, strict=True):
        np.testing.assert_array_equal(np.load(theirs), np.load(mine), strict=True)
    assert json.loads((tmp_path / "ray" / "manifest.json").read_text())["settings"]["num_workers"] == 2
    assert addresses
    assert [ip for ip in addresses if not ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback] == []
    assert not any("dashboard.py" in command for command in commands)  # it would ask the clouds' metadata servers
