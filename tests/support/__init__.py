"""Oracles, hostile inputs, back ends, the emulator and the driver double. It holds no tests."""
