//! The matching of names, dtypes and shapes behind every comparison and every load into tensors.

use std::collections::HashMap;
use std::fmt;

use weightplane_tensor::{Dtype, Shape};

/// What two tensors must have in common before their bytes can be compared or copied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature<'a> {
    /// The name.
    pub name: &'a str,
    /// The type of the elements.
    pub dtype: Dtype,
    /// The shape.
    pub shape: Shape,
}

/// One way in which tensors differ from those expected.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum Mismatch {
    Missing { tensor: String },
    Surplus { tensor: String },
    Form { tensor: String, found: (Dtype, Shape), expected: (Dtype, Shape) },
    Values { tensor: String, first_element: u64 },
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing { tensor } => write!(f, "{tensor:?} is missing"),
            Self::Surplus { tensor } => write!(f, "{tensor:?} is not expected"),
            Self::Form { tensor, found, expected } => {
                write!(
                    f,
                    "{tensor:?} is {} {:?} but should be {} {:?}",
                    found.0, found.1, expected.0, expected.1
                )
            }
            Self::Values { tensor, first_element } => {
                write!(f, "{tensor:?} differs, first at element {first_element}")
            }
        }
    }
}

/// Pairs tensors by name. Returns, for each one found, the position of the expected one with the
/// same dtype and shape if there is one, and then all that does not match.
pub fn match_tensors(
    found: &[Signature<'_>],
    expected: &[Signature<'_>],
) -> (Vec<Option<usize>>, Vec<Mismatch>) {
    let mut unmatched: HashMap<&str, usize> = expected.iter().map(|tensor| tensor.name).zip(0..).collect();
    let mut mismatches = Vec::new();
    let mut pair = |tensor: &Signature<'_>| {
        let form = |tensor: &Signature<'_>| (tensor.dtype, tensor.shape.clone());
        mismatches.push(match unmatched.remove(tensor.name) {
            Some(index) if expected[index] == *tensor => return Some(index),
            Some(index) => Mismatch::Form {
                tensor: tensor.name.into(),
                found: form(tensor),
                expected: form(&expected[index]),
            },
            None => Mismatch::Surplus { tensor: tensor.name.into() },
        });
        None
    };
    let pairs = found.iter().map(&mut pair).collect();
    let missing = expected.iter().filter(|tensor| unmatched.contains_key(tensor.name));
    mismatches.extend(missing.map(|tensor| Mismatch::Missing { tensor: tensor.name.into() }));
    (pairs, mismatches)
}
