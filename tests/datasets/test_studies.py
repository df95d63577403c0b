"""The downloads, against a loopback server."""

import gzip
import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from helpers import SHARED, assert_same, load_shared_data, write_and_read

import scanpy_sam as sam
from scanpy_sam.datasets._download import RemoteFile
from scanpy_sam.datasets._studies import FILES

CONTENTS = {
    "2.5 weeks": gzip.compress(b",a,b\nSmp_005350,1.5,0\nSmp_1,0,2.5\n"),
    "3.5 weeks": gzip.compress(b",c\nSmp_1,7.5\nSmp_005350,3.5\n"),
    "counts": b'"a"\t"b"\t"c"\n"Krt14"\t1\t0\t2\n"Omp"\t0\t5\t0\n',
    "metadata": b'"Experiment"\t"Batch"\t"NREADS"\n"c"\t"K"\t"Y1"\t30\n"a"\t"K"\t"Y1"\t10\n"b"\t"S"\t"Y2"\t20\n',
    "clusters": b"b\t12\na\t1\n",
}


@pytest.fixture
def requested_paths(tmp_path, monkeypatch):
    """Serve CONTENTS in place of the authors' files; the list receives the path of each request."""
    paths = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            paths.append(self.path)

    server = HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("SCANPY_SAM_CACHE", str(tmp_path / "cache"))
    for key, content in CONTENTS.items():
        name = FILES[key].url.rpartition("/")[2]
        (tmp_path / name).write_bytes(content)
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        monkeypatch.setitem(FILES, key, RemoteFile(url, hashlib.sha256(content).hexdigest()))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield paths
    server.shutdown()
    server.server_close()


def test_time_points_are_joined_by_gene(requested_paths, tmp_path):
    adata = sam.datasets.schistosome()
    assert adata.to_df().T.to_dict("list") == {"a": [1.5, 0], "b": [0, 2.5], "c": [3.5, 7.5]}
    assert adata.obs["time_point"].tolist() == ["2.5 weeks", "2.5 weeks", "3.5 weeks"]
    assert adata.var["gene_symbols"].tolist() == ["cabp", "Smp_1"]
    assert_same(write_and_read(adata, tmp_path, "h5ad"), adata)


def test_annotations_are_aligned_by_cell(requested_paths, tmp_path):
    adata = sam.datasets.olfactory()
    assert adata.to_df().to_dict("list") == {"Krt14": [1, 0, 2], "Omp": [0, 5, 0]}
    assert adata.obs["NREADS"].tolist() == [10, 20, 30]
    assert_same(adata.obs["cell_type"], np.array(["HBC", "mOSN", None]))
    assert_same(write_and_read(adata, tmp_path, "h5ad"), adata)


def test_files_are_downloaded_once_into_the_chosen_directory(requested_paths, tmp_path):
    for _ in range(2):
        sam.datasets.schistosome(cache_directory=tmp_path / "other")
    assert len(requested_paths) == len(list((tmp_path / "other").iterdir())) == 2
    assert not (tmp_path / "cache").exists()


def test_a_damaged_cached_file_is_replaced(requested_paths, tmp_path):
    expected = sam.datasets.olfactory()
    (tmp_path / "cache/oeMetadata.txt").write_text("truncated")
    assert_same(sam.datasets.olfactory(), expected)


def test_failed_downloads_name_the_file_and_cache_nothing(requested_paths, tmp_path):
    (tmp_path / "schisto2.5_tpm.csv.gz").write_text("other content")
    with pytest.raises(ValueError, match=r"SHA256.*schisto2\.5"):
        sam.datasets.schistosome()
    (tmp_path / "schisto2.5_tpm.csv.gz").unlink()
    with pytest.raises(OSError, match=r"Cannot download.*schisto2\.5.*cache_directory"):
        sam.datasets.schistosome()
    assert not list((tmp_path / "cache").iterdir())


def test_the_authors_files_give_the_published_matrices():
    early, olfactory = load_shared_data("schistosome_2_5_weeks"), load_shared_data("fletcher_1000")
    for file in FILES.values():  # so that nothing is downloaded
        assert hashlib.sha256((SHARED / "source" / file.url.rpartition("/")[2]).read_bytes()).hexdigest() == file.sha256
    adata = sam.datasets.schistosome(cache_directory=SHARED / "source")
    assert adata.shape == (676, 10782)
    assert_same(adata[adata.obs["time_point"] == "2.5 weeks"].X, early.X, rtol=1e-6)
    adata = sam.datasets.olfactory(cache_directory=SHARED / "source")
    assert_same(adata.X, olfactory.X)
    assert_same(adata.obs[["cell_type", "batch"]].to_numpy(), olfactory.obs[["label", "batch"]].to_numpy())
