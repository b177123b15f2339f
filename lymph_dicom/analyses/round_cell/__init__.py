"""Round cell tumour type and mast cell tumour grade as in ARCTA, after Salvi et al. 2021."""
