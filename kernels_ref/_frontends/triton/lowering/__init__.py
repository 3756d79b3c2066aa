"""From what the evaluator saw and the compiler made, to the IR."""
