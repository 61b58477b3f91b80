"""Runs as `sitecustomize` in every Python under `ddpl run`, however old: the hook, then the user's own."""

import os
import sys

if __name__ == "sitecustomize":
    if sys.hexversion >= 0x03090000:
        if "_DDPL_WARM" in os.environ:
            __import__("_ddpl_warm").serve(int(os.environ.pop("_DDPL_WARM")), os.environ.pop("_DDPL_IMPORTS"))
        __import__("_ddpl_hook").install()

    # Python imports only the first module of this name on its path.
    here, this = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [path for path in sys.path if path != here]
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)
