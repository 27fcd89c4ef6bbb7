"""A write that runs out of room, or whose process is killed halfway, loses nothing."""

import signal

import pytest
from onnx_models import WIDE, assert_close, conv_model, conv_reference
from processes import on_linux, python

import stridewise as sw
from harness import noise

pytestmark = [on_linux, pytest.mark.usefixtures("own_cache")]

X = noise(1, 5, 9, 11)

# Past this size a write fails, as on a full disk. With the signal's default, it is fatal.
LIMITED = """
        import resource, signal, sys, stridewise

        def limit_files():
            signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[1]))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
"""
FATES = pytest.mark.parametrize("is_killed", [False, True], ids=["no room", "killed"])


def run_limited(script, is_killed, *arguments):
    status = -signal.SIGXFSZ if is_killed else 0
    handler = "SIG_DFL" if is_killed else "SIG_IGN"
    return python(LIMITED + script, handler, *arguments, status=status, PYTHONDONTWRITEBYTECODE="1")


@FATES
def test_a_save_leaves_the_old_file(is_killed, wide_file, tmp_path):
    saved = tmp_path / "net.safetensors"
    sw.compile(conv_model()).save(saved)
    script = """
        model = stridewise.compile(sys.argv[2])
        limit_files()
        try:
            model.save(sys.argv[3])
        except stridewise.ResourceError as error:
            print(error)
    """
    printed = run_limited(script, is_killed, wide_file, saved).stdout
    assert_close(sw.load(saved)(X), conv_reference(X))
    if not is_killed:
        assert "net.safetensors" in printed and "too large" in printed
        assert not list(tmp_path.glob("*.partial"))


@FATES
def test_a_cache_write_leaves_a_usable_cache(is_killed, wide_file):
    script = f"""
        from onnx_models import assert_close, conv_reference
        from harness import noise

        limit_files()
        x = noise(*{X.shape})
        assert_close(stridewise.compile(sys.argv[2])(x), conv_reference(x, {WIDE}))
    """
    warned = run_limited(script, is_killed, wide_file).stderr
    assert warned.count("cannot write to its cache") == (not is_killed)
    assert_close(sw.compile(wide_file)(X), conv_reference(X, WIDE))
