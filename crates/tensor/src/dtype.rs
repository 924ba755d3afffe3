use std::fmt;

use serde::{Deserialize, Serialize};

use crate::element_count;

macro_rules! dtypes {
    ($($variant:ident $name:literal $bits:literal $dlpack:literal $python:literal;)*) => {
        /// The type of a tensor's elements: the 22 that safetensors defines.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum Dtype {
            $(#[doc = concat!("`", $python, "`")] #[serde(rename = $name)] $variant,)*
        }

        impl Dtype {
            /// Every dtype.
            pub const ALL: &[Dtype] = &[$(Dtype::$variant),*];

            /// The name in a safetensors header.
            pub fn name(self) -> &'static str {
                match self { $(Dtype::$variant => $name,)* }
            }

            /// The size of one element.
            pub fn bits(self) -> u64 {
                match self { $(Dtype::$variant => $bits,)* }
            }

            /// DLPack's `DLDataTypeCode`.
            pub fn dlpack_code(self) -> u8 {
                match self { $(Dtype::$variant => $dlpack,)* }
            }

            /// The name that NumPy, `ml_dtypes` and torch use, where they have the type.
            pub fn python_name(self) -> &'static str {
                match self { $(Dtype::$variant => $python,)* }
            }
        }
    };
}

dtypes! {
    Bool       "BOOL"         8  6 "bool";
    F4         "F4"           4 17 "float4_e2m1fn";
    F6E2M3     "F6_E2M3"      6 15 "float6_e2m3fn";
    F6E3M2     "F6_E3M2"      6 16 "float6_e3m2fn";
    U8         "U8"           8  1 "uint8";
    I8         "I8"           8  0 "int8";
    F8E5M2     "F8_E5M2"      8 12 "float8_e5m2";
    F8E4M3     "F8_E4M3"      8 10 "float8_e4m3fn";
    F8E8M0     "F8_E8M0"      8 14 "float8_e8m0fnu";
    F8E4M3Fnuz "F8_E4M3FNUZ"  8 11 "float8_e4m3fnuz";
    F8E5M2Fnuz "F8_E5M2FNUZ"  8 13 "float8_e5m2fnuz";
    I16        "I16"         16  0 "int16";
    U16        "U16"         16  1 "uint16";
    F16        "F16"         16  2 "float16";
    BF16       "BF16"        16  4 "bfloat16";
    I32        "I32"         32  0 "int32";
    U32        "U32"         32  1 "uint32";
    F32        "F32"         32  2 "float32";
    C64        "C64"         64  5 "complex64";
    F64        "F64"         64  2 "float64";
    I64        "I64"         64  0 "int64";
    U64        "U64"         64  1 "uint64";
}

impl Dtype {
    /// The bytes that a packed tensor of `shape` takes. `None` if that overflows or ends inside a byte.
    pub fn byte_len(self, shape: &[u64]) -> Option<u64> {
        let bits = element_count(shape)?.checked_mul(self.bits())?;
        bits.is_multiple_of(8).then_some(bits / 8)
    }

    /// Whether this is an integer type, or bool.
    pub fn is_whole(self) -> bool {
        matches!(self.dlpack_code(), 0 | 1 | 6)
    }

    /// The dtype whose [`python_name`](Self::python_name) is `name`.
    pub fn from_python_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.python_name() == name)
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
