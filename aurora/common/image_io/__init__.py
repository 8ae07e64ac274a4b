"""Reading images and their captions, for --images, aurora.prepare and evals.fid. The entry point is collection.py."""
