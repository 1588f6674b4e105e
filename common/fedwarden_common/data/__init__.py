"""Dataset readers. This module and `contract` do not import torch."""
