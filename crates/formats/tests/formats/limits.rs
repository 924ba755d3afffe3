//! Small files that ask for much.

use weightplane_base::ErrorKind::{Corrupt, Unsupported};

use crate::support::*;

fn tensor() -> Vec<u8> {
    tensor_pickle(0, 8, 1)
}

/// A dict of one tensor, and of what the instructions `other` make.
fn beside_a_tensor(other: &[u8]) -> Vec<u8> {
    legacy_file(&[b"}(U\x01w", &tensor()[..], b"U\x05other", other, b"u"].concat())
}

/// Puts the top value twice in a tuple, and so on for `levels`.
fn doublings(levels: usize) -> Vec<u8> {
    b"2\x86".repeat(levels)
}

#[test]
fn deep_nesting_is_refused_without_overflowing_the_stack() {
    let nested = |levels| legacy_file(&[tensor(), vec![0x85; levels]].concat());
    assert_eq!(names(&open_file(&nested(200)).unwrap())[0].len(), 2 * 200 - 1);
    assert_fails(open_file(&nested(500_000)), Unsupported, "more than 200 levels of nesting");
}

#[test]
fn deep_nesting_inside_an_unknown_object_does_not_matter() {
    let object = [&b"cm\nC\nN"[..], &vec![0x85; 500_000], b"R"].concat();
    assert_eq!(open_file(&beside_a_tensor(&object)).unwrap().catalog.left_out, ["other (m.C)"]);
}

#[test]
fn shared_containers_cannot_multiply_tensors_or_names() {
    assert_eq!(names(&open_file(&legacy_file(&[tensor(), doublings(3)].concat())).unwrap()).len(), 8);
    assert_fails(open_file(&legacy_file(&[tensor(), doublings(100)].concat())), Unsupported, "unfolded");
    let long_key = [&b"}T\x00\x00\x01\x00"[..], &[b'k'; 1 << 16], &tensor(), &doublings(12), b"s"].concat();
    assert_fails(open_file(&legacy_file(&long_key)), Unsupported, "bytes of names");
}

#[test]
fn plain_values_that_multiply_or_contain_themselves_are_only_left_out() {
    for other in [[b"N", &doublings(100)[..]].concat(), b"]2a".into()] {
        let source = open_file(&beside_a_tensor(&other)).unwrap();
        assert_eq!((&source.catalog.left_out[..], source.catalog.values.len()), (&["other".into()][..], 0));
    }
}

#[test]
fn a_cycle_through_tensors_is_refused() {
    assert_fails(
        open_file(&legacy_file(&[b"]2a", &tensor()[..], b"a"].concat())),
        Unsupported,
        "contains itself",
    );
}

#[test]
fn zero_strides_cannot_describe_a_huge_tensor() {
    assert_eq!(open_file(&legacy_file(&tensor_pickle(0, 1 << 28, 0))).unwrap().catalog.bytes(), 1 << 28);
    assert_fails(open_file(&legacy_file(&tensor_pickle(0, 1 << 40, 0))), Unsupported, "views are expanded");
}

#[test]
fn claimed_lengths_and_slots_allocate_nothing() {
    assert_fails(open_file(&legacy_file(b"\x8e\xff\xff\xff\xff\xff\xff\xff\x7f")), Corrupt, "truncated");
    assert_fails(open_file(&legacy_file(b"Nr\xff\xff\xff\xff")), Corrupt, "memo slot");
}

#[test]
fn the_stack_is_bounded() {
    assert_fails(open_file(&legacy_file(&vec![b'('; 4_000_001])), Unsupported, "stack");
}

#[test]
fn values_are_counted_as_they_are_made() {
    // It is no whole pickle, so any later check would call it damaged.
    let tuples = [&b"N"[..], &vec![0x85; 20_000_000], b"\xff"].concat();
    assert_fails(open_file(&legacy_file(&tuples)), Unsupported, "more than 20000000 values");
    assert_fails(open_file(&legacy_file(&[&b"N"[..], &[0x94; 300]].concat())), Corrupt, "memo slot");
}

#[test]
fn measuring_stops_at_the_limit() {
    let too_deep = [&b"N"[..], &[0x85; 300]].concat();
    let both = [tensor(), doublings(100), too_deep, vec![0x86]].concat();
    assert_fails(open_file(&legacy_file(&both)), Unsupported, "unfolded");
}
