import gzip
import sys
import zlib

import pytest

from onbudget.http.encodings import decoder

ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
BODY = b": ping\n\n" * 200_000


@pytest.mark.parametrize("step", [1, 10**6])
@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", lambda body: gzip.compress(body[:9]) + gzip.compress(body[9:])),
        ("deflate", zlib.compress),
        ("deflate", lambda body: zlib.compress(body, wbits=-15)),
        ("Deflate, identity, GZIP", lambda body: gzip.compress(zlib.compress(body))),
        ("br", lambda body: pytest.importorskip("brotli").compress(body, quality=2)),
        ("zstd", lambda body: pytest.importorskip(ZSTD).compress(body)),
    ],
)
def test_a_body_comes_out_whole_in_small_pieces(encoding, compress, step):
    data, decode = compress(BODY), decoder(encoding)
    pieces = [piece for at in range(0, len(data), step) for piece in decode(data[at : at + step])]
    assert b"".join(pieces) == BODY
    assert max(map(len, pieces)) <= 256 * 1024


@pytest.mark.parametrize("encoding", ["rot13", "gzip," * 6])
def test_what_cannot_be_decoded_has_no_decoder(encoding):
    assert decoder(encoding) is None
