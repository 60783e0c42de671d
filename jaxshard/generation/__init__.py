"""`js.generate` (start at generate.py): its options, its compiled loop, sampling and beams."""
