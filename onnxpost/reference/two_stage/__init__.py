"""The steps between the networks of Faster and Mask R-CNN."""
