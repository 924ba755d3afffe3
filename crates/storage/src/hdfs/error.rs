use std::error::Error as StdError;

use hdfs_native::HdfsError;

use crate::StorageError;
use crate::net::{self, Failure};
use crate::store::Call;

pub(super) fn explain(call: &Call<'_>, error: &(dyn StdError + 'static)) -> Failure {
    let path = call.path.clone();
    match net::causes(error).find_map(|cause| cause.downcast_ref()) {
        Some(HdfsError::FileNotFound(_)) => StorageError::NotFound { path }.into(),
        Some(HdfsError::AlreadyExists(_)) => StorageError::Exists { path }.into(),
        Some(HdfsError::RPCError(class, text) | HdfsError::FatalRPCError(class, text)) => {
            exception(call, class, text)
        }
        Some(cause @ (HdfsError::IOError(_) | HdfsError::DataTransferError(_))) => {
            Failure::Passing(call.failed(net::describe(cause)))
        }
        // That is how the wrapper answers when asked about a folder.
        None if matches!(error.downcast_ref(), Some(object_store::Error::NotFound { .. })) => {
            StorageError::NotFound { path }.into()
        }
        _ => call.failed(net::describe(error)).into(),
    }
}

/// Explains a Java exception, whose `text` is a message and then a stack trace.
fn exception(call: &Call<'_>, class: &str, text: &str) -> Failure {
    let (path, message) = (call.path.clone(), text.lines().next().unwrap_or_default());
    match class.rsplit('.').next().unwrap_or(class) {
        // With two NameNodes it comes wrapped in a RetriableException.
        name if name == "SafeModeException" || message.contains("Name node is in safe mode") => {
            StorageError::SafeMode { action: call.action, path }.into()
        }
        "FileNotFoundException" | "ParentNotDirectoryException" if call.action != "write" => {
            StorageError::NotFound { path }.into()
        }
        "AccessControlException" => {
            call.denied(message.into(), "HADOOP_USER_NAME or the Kerberos ticket").into()
        }
        "IOException" if message.contains("is not empty") => StorageError::Exists { path }.into(),
        name @ ("StandbyException" | "RetriableException") => {
            Failure::Passing(call.failed(format!("{name}: {message}")))
        }
        name => call.failed(format!("{name}: {message}")).into(),
    }
}
