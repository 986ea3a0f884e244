"""torchft's compiled module, which holds its lighthouse and all its clients. Run as a script, `torchft_lighthouse`.

It is loaded without its package, whose logging cannot be imported beside OpenTelemetry 1.46.
"""

import functools
import importlib.machinery
import importlib.util


@functools.cache
def load():
    package = importlib.util.find_spec("torchft")
    spec = importlib.machinery.PathFinder.find_spec("_torchft", package.submodule_search_locations)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if __name__ == "__main__":
    load().lighthouse_main()
