"""lmloom assembles a language model from plugins.

    model = lmloom.train({"data": {"train": "input.txt"}})
    print(model.generate("The dog"))

This is the whole public surface. Each name is imported when it is first used, so that finding
plugins and listing their parts never waits for torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
