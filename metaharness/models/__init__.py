"""Adapters from the `Model` protocol to providers. Importing this package imports no SDK."""

from metaharness.models.loading import load_model
from metaharness.models.prices import PriceTable
from metaharness.models.table import ModelTable

__all__ = ["ModelTable", "PriceTable", "load_model"]
