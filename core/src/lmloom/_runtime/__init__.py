"""The process that lmloom runs in: its device, its peers under torchrun, and its console."""
