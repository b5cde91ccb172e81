import gc

import psutil
import pytest
import tiny

import coli


def test_a_damaged_embedding_is_noticed_though_its_rows_are_read_on_demand(tmp_path):
    folder = coli.convert(tiny.save(tiny.model("olmoe"), tmp_path / "source"), tmp_path / "out").folder
    with (folder / "embedding.safetensors").open("r+b") as file:
        file.seek(9000)
        file.write(b"damage")
    with pytest.raises(coli.ColiError, match=r"embedding\.safetensors is damaged"):
        coli.load(folder)


def test_an_engine_that_is_dropped_closes_its_files(container):
    def open_files():
        gc.collect()
        return {file.fd for file in psutil.Process().open_files() if file.path.startswith(str(container))}

    before, engine = open_files(), coli.load(container)
    assert open_files() > before
    del engine
    assert open_files() == before
