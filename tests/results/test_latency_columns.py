import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import replayer
from tests.helpers import write_trace
from tests.scripted import by_tokens

COLUMNS = ["ttft_ms", "tpot_ms", "e2e_ms"]


@pytest.mark.parametrize("virtual", [False, True])
def test_the_columns_give_the_summarys_figures(serve, tmp_path, virtual):
    rows = [(5 * i, 20, 10 + i, {"stream": i % 4 > 0}) for i in range(20)]
    server = {"virtual": True} if virtual else {"url": serve().url}
    result = replayer.run(write_trace(tmp_path / "t.jsonl", rows), out=tmp_path / "out", **server)
    table = pd.read_parquet(tmp_path / "out" / "requests.parquet")
    assert table[COLUMNS].count().tolist() == [15, 15, 20]
    for name in COLUMNS:
        figures, values = getattr(result, name), table[name].dropna()
        assert (figures.p90, figures.mean) == pytest.approx((np.percentile(values, 90), values.mean()), abs=1e-4)


def test_a_figure_that_a_request_lacks_is_null(serve, tmp_path):
    server = serve(by_tokens({3: lambda call: call.respond(500, b"broken")}))
    trace = write_trace(tmp_path / "t.jsonl", [(0, 20, 1), (5, 20, 2), (10, 20, 3)])
    replayer.run(trace, url=server.url, out=tmp_path / "out")
    table = pq.read_table(tmp_path / "out" / "requests.parquet")
    nulls = [table[name].is_null().to_pylist() for name in COLUMNS]
    assert nulls == [[False, False, True], [True, False, True], [False, False, True]]
