"""What tensor names mean. `structure.Structure` describes one model, and the other modules supply its parts."""
