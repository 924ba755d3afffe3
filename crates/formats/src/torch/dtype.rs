//! Torch's names for dtypes. They are Python's usual ones, but for F4: torch counts it in pairs.

use weightplane_tensor::Dtype;

const F4_PAIR: &str = "float4_e2m1fn_x2";

/// The storage classes, with their dtypes and the bytes in one element. Dtypes that came after
/// these use the untyped class, and are named beside it.
const STORAGE_CLASSES: &[(&str, &str, u64)] = &[
    ("FloatStorage", "float32", 4),
    ("BFloat16Storage", "bfloat16", 2),
    ("HalfStorage", "float16", 2),
    ("DoubleStorage", "float64", 8),
    ("LongStorage", "int64", 8),
    ("IntStorage", "int32", 4),
    ("ShortStorage", "int16", 2),
    ("CharStorage", "int8", 1),
    ("ByteStorage", "uint8", 1),
    ("UntypedStorage", "uint8", 1),
    ("BoolStorage", "bool", 1),
    ("ComplexFloatStorage", "complex64", 8),
    ("ComplexDoubleStorage", "complex128", 16),
    ("QInt8Storage", "qint8", 1),
    ("QInt32Storage", "qint32", 4),
    ("QUInt8Storage", "quint8", 1),
    ("QUInt4x2Storage", "quint4x2", 1),
    ("QUInt2x4Storage", "quint2x4", 1),
];

/// The dtype and the element size of a storage class.
pub(super) fn of_storage_class(class: &str) -> Option<(&'static str, u64)> {
    STORAGE_CLASSES.iter().find(|entry| entry.0 == class).map(|&(_, dtype, width)| (dtype, width))
}

/// The storage class for a dtype, if it has one of its own.
pub(super) fn storage_class(name: &str) -> Option<&'static str> {
    STORAGE_CLASSES.iter().find(|entry| entry.1 == name).map(|entry| entry.0)
}

/// Our dtype for torch's.
pub(super) fn from_name(name: &str) -> Option<Dtype> {
    match name {
        F4_PAIR => Some(Dtype::F4),
        _ => Dtype::from_python_name(name).filter(|dtype| dtype.bits() >= 8),
    }
}

/// Torch's dtype for ours.
pub(super) fn name(dtype: Dtype) -> Option<&'static str> {
    match dtype {
        Dtype::F4 => Some(F4_PAIR),
        _ => (dtype.bits() >= 8).then(|| dtype.python_name()),
    }
}

/// How many of our elements one of torch's is. They lie along the last axis.
pub(super) fn lanes(dtype: Dtype) -> u64 {
    if dtype == Dtype::F4 { 2 } else { 1 }
}
