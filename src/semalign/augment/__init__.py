"""Data augmentation of whole batches, on the device that holds them. Images are uint8, (images, 3, height, width).

Every image has its own random parameters. They are drawn on the CPU, so that no operation waits for the GPU.
"""
