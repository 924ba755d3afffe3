use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use weightplane_base::ErrorKind::{Corrupt, Mismatch, Unsupported};
use weightplane_tensor::{Dtype, Tensor};

use crate::memory::read_all;
use crate::support::*;

fn one_of_each_dtype() -> Vec<(String, Tensor)> {
    let tensor = |(&dtype, seed): (&Dtype, u64)| {
        let bytes = noise(dtype.byte_len(&[3, 4]).unwrap() as usize, seed);
        (dtype.name().to_owned(), Tensor::new(dtype, &[3, 4], bytes).unwrap())
    };
    Dtype::ALL.iter().zip(0..).map(tensor).collect()
}

fn reference_view(tensor: &Tensor) -> TensorView<'_> {
    let dtype = serde_json::from_value(tensor.dtype().name().into()).unwrap();
    TensorView::new(dtype, vec![3, 4], tensor.bytes().unwrap()).unwrap()
}

/// A header with a U8 tensor for each name, extent and pair of offsets.
fn header(tensors: &[(&str, u64, u64, u64)]) -> String {
    let entry = |(name, extent, start, end): &(&str, u64, u64, u64)| {
        format!(r#""{name}":{{"dtype":"U8","shape":[{extent}],"data_offsets":[{start},{end}]}}"#)
    };
    format!("{{{}}}", tensors.iter().map(entry).collect::<Vec<_>>().join(","))
}

#[test]
fn the_reference_reads_all_22_dtypes_as_we_write_them() {
    let tensors = one_of_each_dtype();
    let file = written("all.safetensors", &tensors).unwrap();
    let reference = SafeTensors::deserialize(&file).unwrap();
    assert_eq!(reference.len(), 22);
    for (name, tensor) in &tensors {
        assert_eq!(reference.tensor(name).unwrap(), reference_view(tensor));
    }
}

#[test]
fn we_read_all_22_dtypes_as_the_reference_writes_them() {
    let tensors = one_of_each_dtype();
    let file = safetensors::serialize(tensors.iter().map(|(name, it)| (name, reference_view(it))), None);
    let source = open_file(&file.unwrap()).unwrap();
    let read = read_all(&source).unwrap();
    for (name, tensor) in &tensors {
        let info = &source.catalog.tensors[source.catalog.find(name).unwrap()];
        assert_eq!((info.dtype, &info.shape[..]), (tensor.dtype(), tensor.shape()));
        assert_eq!(read[name], tensor.bytes().unwrap());
    }
}

#[test]
fn the_lax_forms_that_the_reference_accepts_are_read() {
    let w = r#""w":{"dtype":"F32","shape":[],"data_offsets":[1,5]}"#;
    let odd = r#""odd":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}"#;
    let empty = r#""empty":{"dtype":"I64","shape":[0,3],"data_offsets":[1,1]}"#;
    for header in [
        format!("{{{odd},{w}}}"),
        format!(" {{{odd},{w}}}\n  "),
        format!("{{{w},{empty},{odd}}}"),
        format!(r#"{{"__metadata__":null,{odd},{w}}}"#),
        format!(r#"{{"__metadata__":{{"a":"1","a":"2"}},{odd},{w}}}"#),
    ] {
        let file = raw_safetensors(&header, &[9, 1, 2, 3, 4]);
        SafeTensors::deserialize(&file).unwrap();
        assert_eq!(read_all(&open_file(&file).unwrap()).unwrap()["w"], [1, 2, 3, 4], "{header}");
    }
}

#[test]
fn offsets_must_tile_the_data() {
    for (tensors, says) in [
        (&[("a", 2, 0, 2), ("b", 1, 3, 4)][..], "\"b\" starts at offset 3"),
        (&[("a", 3, 0, 3), ("b", 2, 2, 4)], "\"b\" starts at offset 2"),
        (&[("a", 3, 0, 4)], "\"a\" takes 3 bytes"),
        (&[("a", 4, 4, 0)], "\"a\" takes 4 bytes"),
        (&[("a", 3, 0, 3)], "1 bytes after its last tensor"),
        (&[("a", 5, 0, 5)], "truncated"),
    ] {
        assert_fails(open_file(&raw_safetensors(&header(tensors), &[0; 4])), Corrupt, says);
    }
}

#[test]
fn a_repeated_name_is_refused() {
    let file = raw_safetensors(&header(&[("a", 2, 0, 2), ("a", 2, 2, 4)]), &[0; 4]);
    assert_fails(open_file(&file), Corrupt, "two tensors named \"a\"");
}

#[test]
fn impossible_entries_are_refused() {
    for (dtype, shape, says) in [
        ("F4", "[3]", "not a whole number of bytes"),
        ("F64", "[4294967296,4294967296]", "too large"),
        ("U8", "[-1]", "not a valid safetensors file"),
        ("F128", "[1]", "F128"),
    ] {
        let header = format!(r#"{{"a":{{"dtype":"{dtype}","shape":{shape},"data_offsets":[0,1]}}}}"#);
        assert_fails(open_file(&raw_safetensors(&header, &[0])), Corrupt, says);
    }
}

#[test]
fn a_bad_header_is_refused() {
    assert_fails(open_file(&raw_safetensors("{\"a\":", &[])), Corrupt, "not a valid safetensors file");
    assert_fails(
        open_file(&raw_safetensors(r#"{"__metadata__":{"a":1}}"#, &[])),
        Corrupt,
        "expected a string",
    );
    assert_fails(open_file(&[&1000u64.to_le_bytes()[..], b"{}"].concat()), Corrupt, "truncated");
    assert_fails(
        open_file(&[&100_000_001u64.to_le_bytes()[..], b"{}"].concat()),
        Unsupported,
        "over the limit",
    );
}

#[test]
fn the_metadata_key_cannot_name_a_tensor() {
    let tensors = [("__metadata__".to_owned(), byte_tensor(1, 0))];
    assert_fails(written("a.safetensors", &tensors), Unsupported, "__metadata__");
}

#[test]
fn what_a_failed_download_leaves_is_named() {
    for (bytes, says) in [
        (&b""[..], "empty"),
        (b"\x10\x01\0", "cut off"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html><body>403 Forbidden</body></html>", "HTML"),
        (b"{\"error\": \"Access to this model is restricted\"}", "JSON text"),
        (b"GGUF\x03\0\0\0", "GGUF"),
        (&[0x55; 100], "no format"),
    ] {
        assert_fails(open_file(bytes), Corrupt, says);
    }
}

#[test]
fn a_key_selects_and_strips_a_dotted_prefix() {
    let file = file_of("m.safetensors", &["text.a", "text.b", "text2.a", "vision.a", "vision.b"]);
    let files = [("model.safetensors", &file[..])];
    let source = open_folder(&files, Some("text")).unwrap();
    assert_eq!(names(&source), ["a", "b"]);
    assert_eq!(source.catalog.left_out, ["text2 (1 tensor)", "vision (2 tensors)"]);
    assert_fails(open_folder(&files, Some("tex")), Mismatch, "text (2 tensors), text2 (1 tensor), vision");
}
