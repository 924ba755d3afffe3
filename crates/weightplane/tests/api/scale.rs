//! What a checkpoint costs a rank must not grow as ranks times tensors. This runs the simulation of
//! `scripts/bench --only scale` at small sizes, and looks only at counts.

#[path = "../../benches/scale/checkpoints.rs"]
mod checkpoints;
#[path = "../../benches/scale/meter.rs"]
mod meter;

#[test]
fn a_rank_pays_for_its_own_share_of_a_checkpoint() {
    let [few, many] = [8, 24].map(|world| {
        let folder = tempfile::tempdir().unwrap();
        checkpoints::run(folder.path(), world, 100).unwrap()
    });
    for (few, many) in few.iter().zip(&many) {
        // The last rank is neither rank 0 nor the first of a host.
        let [few_cost, cost] = [few, many].map(|call| *call.costs.last().unwrap());
        assert!(cost.board_bytes < few_cost.board_bytes * 3 / 2 + 1000, "{}", many.name);
        assert!(cost.files <= few_cost.files + 8, "{}", many.name);
        let [few_total, total] = [few, many].map(|call| call.costs[0].board_bytes);
        assert!(total < 5 * few_total, "{}", many.name);
    }
    // The delta's rank 0 reads the whole manifest of its parent. A restore starts with one read of 64 KiB.
    let whole = many[1].costs[0].manifest_bytes;
    assert!(many[1].costs[1..].iter().all(|cost| cost.manifest_bytes == 0));
    assert!(many[2..4].iter().flat_map(|call| &call.costs).all(|cost| cost.manifest_bytes < whole / 2));
}
