"""Results in netCDF files that are replaced whole and checked when they are opened.

`results` knows the kinds of result, `encoding` turns what netCDF cannot hold into text, `checksum`
seals and verifies the bytes, and `replacing` puts the new file in the old one's place.
"""
