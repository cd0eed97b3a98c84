"""Views of a batch, made on its device. Images are uint8, (images, 3, height, width).

Every image has its own random draws. They are made on the host, so that no operation waits for the GPU.
"""
