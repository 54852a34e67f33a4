"""What sequences remember between steps: pages of keys and values, recurrent slots, and a tree of shared prefixes."""
