/* The errors that the stand-in gives: the driver's name, the runtime's, and the text. Both APIs number them alike. */
#pragma once
#define ERRORS(X) \
    X(CUDA_SUCCESS, cudaSuccess, "no error") \
    X(CUDA_ERROR_INVALID_VALUE, cudaErrorInvalidValue, "invalid argument") \
    X(CUDA_ERROR_OUT_OF_MEMORY, cudaErrorMemoryAllocation, "out of memory") \
    X(CUDA_ERROR_NOT_INITIALIZED, cudaErrorInitializationError, "initialization error") \
    X(CUDA_ERROR_NO_DEVICE, cudaErrorNoDevice, "no CUDA-capable device is detected") \
    X(CUDA_ERROR_INVALID_DEVICE, cudaErrorInvalidDevice, "invalid device ordinal") \
    X(CUDA_ERROR_INVALID_CONTEXT, cudaErrorDeviceUninitialized, "invalid device context") \
    X(CUDA_ERROR_ECC_UNCORRECTABLE, cudaErrorECCUncorrectable, "uncorrectable ECC error encountered") \
    X(CUDA_ERROR_INVALID_HANDLE, cudaErrorInvalidResourceHandle, "invalid resource handle") \
    X(CUDA_ERROR_ILLEGAL_STATE, cudaErrorIllegalState, "the operation cannot be performed in the present state") \
    X(CUDA_ERROR_NOT_FOUND, cudaErrorSymbolNotFound, "named symbol not found") \
    X(CUDA_ERROR_NOT_READY, cudaErrorNotReady, "device not ready") \
    X(CUDA_ERROR_ILLEGAL_ADDRESS, cudaErrorIllegalAddress, "an illegal memory access was encountered") \
    X(CUDA_ERROR_ASSERT, cudaErrorAssert, "device-side assert triggered") \
    X(CUDA_ERROR_LAUNCH_FAILED, cudaErrorLaunchFailure, "unspecified launch failure") \
    X(CUDA_ERROR_NOT_PERMITTED, cudaErrorNotPermitted, "operation not permitted") \
    X(CUDA_ERROR_NOT_SUPPORTED, cudaErrorNotSupported, "operation not supported") \
    X(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing") \
    X(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, cudaErrorStreamCaptureInvalidated, "operation failed due to a previous error during capture") \
    X(CUDA_ERROR_STREAM_CAPTURE_MERGE, cudaErrorStreamCaptureMerge, "operation would result in a merge of separate capture sequences") \
    X(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, cudaErrorStreamCaptureUnmatched, "capture was not ended in the same stream as it began") \
    X(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, cudaErrorStreamCaptureUnjoined, "capturing stream has unjoined work") \
    X(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, cudaErrorStreamCaptureIsolation, "dependency created on uncaptured work in another stream") \
    X(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, cudaErrorStreamCaptureImplicit, "operation would make the legacy stream depend on a capturing blocking stream") \
    X(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, cudaErrorStreamCaptureWrongThread, "attempt to terminate a thread-local capture sequence from another thread") \
    X(CUDA_ERROR_CAPTURED_EVENT, cudaErrorCapturedEvent, "operation not permitted on an event last recorded in a capturing stream")
