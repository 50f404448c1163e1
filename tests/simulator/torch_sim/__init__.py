"""A simulated accelerator, `sim`, and its backend, `simccl`. The README beside this has its use."""


def install():
    """Torch calls this as it is imported, because of the entry point in `torch_sim-0.dist-info`."""
    from torch_sim import kernels, libraries, plugin

    plugin.register()
    kernels.register()
    libraries.register()
