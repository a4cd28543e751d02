import io

import pandas as pd

from rsnet.runtime import tables

TEXT = "[a](b) & <i>|50% x_y\nz"


def test_text_stays_text_in_every_style():
    def cell(style):
        return tables.render([{"name": TEXT, "best": tables.Bold("<")}], style)

    assert r"| \[a\](b) \& \<i\>\|50% x_y z | **\<**" in cell("markdown")
    assert "[a](b) &amp; &lt;i&gt;|50% x_y z" in cell("html") and "<b>&lt;</b>" in cell("html")
    assert r"{[}a](b) \& \textless{}i\textgreater{}\textbar{}50\% x\_y z & \textbf{\textless{}}" in cell("latex")
    assert "007" in tables.render([{"name": "007"}])


def test_csv_is_what_a_spreadsheet_expects():
    rows = [{"name": "façade", "count": 1, "gain": -0.5}, {"name": "=1+1", "count": None, "gain": float("nan")}]
    assert tables.to_csv(rows) == "\ufeffname,count,gain\nfaçade,1,-0.5\n'=1+1,,\n".encode()
    frame = pd.DataFrame({"name": [TEXT], "length": [1.25]})
    pd.testing.assert_frame_equal(pd.read_csv(io.BytesIO(tables.to_csv(frame))), frame)
