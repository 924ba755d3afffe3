use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use weightplane_base::Result;
use weightplane_shard::bundle::SetRecord;
use weightplane_tensor::{Dtype, Piece, Shape, element_count};

use crate::OpenOptions;
use crate::open::Model;

/// What a model holds.
#[derive(Clone, Debug, Serialize)]
pub struct Inspection {
    /// The model.
    pub model: String,
    /// For bundles, the set that they belong to.
    pub set: Option<SetRecord>,
    /// For one bundle, its worker.
    pub worker: Option<String>,
    /// The number of elements in all tensors.
    pub parameters: u64,
    /// Their size.
    pub bytes: u64,
    /// The tensors, by name.
    pub tensors: Vec<TensorSummary>,
    /// The free text in its headers.
    pub metadata: BTreeMap<String, String>,
    /// The config, tokenizer and other files that travel with it.
    pub side_files: Vec<String>,
    /// What lies beside the weights and would not be carried along.
    pub left_out: Vec<String>,
    /// The small plain values among that.
    pub values: BTreeMap<String, serde_json::Value>,
}

/// One tensor, or a worker's piece of one.
#[derive(Clone, Debug, Serialize)]
pub struct TensorSummary {
    /// The name.
    pub name: String,
    /// The type of the elements.
    pub dtype: Dtype,
    /// The shape as it is stored.
    pub shape: Shape,
    /// The size.
    pub bytes: u64,
    /// For a piece, the shape of the whole tensor.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub global_shape: Option<Shape>,
    /// Which piece of that it is.
    #[serde(skip_serializing_if = "Piece::is_whole")]
    pub piece: Piece,
}

impl TensorSummary {
    pub(crate) fn of_piece(name: &str, dtype: Dtype, global_shape: &[u64], piece: &Piece) -> Self {
        let shape = piece.shape(global_shape);
        let bytes = dtype.byte_len(&shape).unwrap_or_default();
        let global_shape = (!piece.is_whole()).then(|| global_shape.into());
        Self { name: name.into(), dtype, shape, bytes, global_shape, piece: piece.clone() }
    }
}

/// Lists what `model` holds. Only headers are read.
pub fn inspect(model: impl AsRef<Path>, options: &OpenOptions) -> Result<Inspection> {
    let model = Model::find(model.as_ref(), options)?;
    let catalog = model.open()?.catalog;
    let lone = model.lone_bundle().map(|bundle| &bundle.manifest);
    let tensors: Vec<_> = match lone {
        Some(manifest) => (manifest.tensors.iter())
            .map(|record| TensorSummary::of_piece(&record.name, record.dtype, &record.shape, &record.piece))
            .collect(),
        None => (catalog.tensors.iter())
            .map(|info| TensorSummary::of_piece(&info.name, info.dtype, &info.shape, &Piece::WHOLE))
            .collect(),
    };
    Ok(Inspection {
        set: model.bundles.as_ref().map(|bundles| bundles.record().clone()),
        worker: lone.map(|manifest| manifest.worker().into()),
        parameters: tensors
            .iter()
            .filter_map(|tensor| element_count(&tensor.shape))
            .fold(0, u64::saturating_add),
        bytes: catalog.bytes(),
        tensors,
        side_files: catalog.side_files.iter().map(|file| file.name.clone()).collect(),
        model: catalog.name,
        metadata: catalog.metadata,
        left_out: catalog.left_out,
        values: catalog.values,
    })
}
