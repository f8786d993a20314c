"""`llamita tune`: measures every backend and tile config on this machine, and saves the choices that `auto` may use."""
