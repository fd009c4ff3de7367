"""The running sidecar: admission, workers, the gate, the relay and their supervision."""
