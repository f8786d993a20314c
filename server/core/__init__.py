"""The engine's core: scheduling, the KV pool's blocks, and the step. It knows no HTTP and no settings."""
