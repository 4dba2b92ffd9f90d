"""The host model of Ascend C."""
