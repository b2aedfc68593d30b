"""Weight formats: a file for each way in which a matrix can be held on the device.

Each file has a subclass of `products.projection.WeightFormat`, with the tables that choose its kernels and tiles. The
tables were measured on an H100, within whole steps. A choice may change only at a power of two of the token count,
because start-up compiles every kernel by trying those counts. The packed formats' tables are in `packed/choice.py`.
"""
