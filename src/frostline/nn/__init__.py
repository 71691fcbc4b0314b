"""Graph and the layers that imported networks need."""
