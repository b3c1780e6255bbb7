"""Operations, their programs and the devices that run them. Nothing here knows a `Tensor`."""
