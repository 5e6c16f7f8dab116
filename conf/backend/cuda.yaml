name: cuda
device: null
tf32: false  # Faster float32 products, with inputs rounded to 10 bits of mantissa.
flex_attention: false  # For packed rows and sliding windows. It needs Triton.
